"""A run as one HTML file, for a reader who has never heard of smoothing.

`terms.py` works out what the run's certificates say, and `contents.py` its figures and its weakest
inputs. `page.py` puts both into the files of `templates`, which hold all the wording and escape
every value.
"""
