from ._check.checking import check as check
