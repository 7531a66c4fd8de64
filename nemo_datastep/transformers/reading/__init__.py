"""`read_samples`: from the files that people have to samples in a memory-mapped cache.

sources.py   finds the files or the dataset that a source names
records.py   reads their lines and rows
forms.py     knows the forms of a line
items.py     tokenizes a line, and checks its samples
filling.py   does that for all lines, on all cores
cache.py     keeps the result
dataset.py   gives it out, item by item
"""
