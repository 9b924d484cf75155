"""The typed results that the tab, the command line and ``load`` share. docs/reference.md says which are public.

An unknown value is None. Where a type has ``unknown``, it maps the name of each such field to the reason and the
setting that would supply it; ``sources`` says where each known value comes from. In sentences, code is set between
backticks and everything else is plain text.
"""
