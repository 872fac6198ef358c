from glassrun._checks.checking import check as check
