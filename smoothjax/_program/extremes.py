"""Superseded by `Tuning.may_drop_nan`."""

import operator

may_drop_nan = operator.attrgetter("may_drop_nan")
