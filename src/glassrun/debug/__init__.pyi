from ._check import check as check
from ._diff import diff as diff
from ._explain.explain import explain as explain
from ._fork import fork as fork
from ._report.page import report as report
from ._rewind import rewind as rewind
from ._suspects import suspects as suspects
