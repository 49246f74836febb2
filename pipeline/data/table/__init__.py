"""`data=table`: a file's rows, then its cells, typed columns, and features with a target."""
