"""`data=table`: from a CSV, TSV, Parquet or xlsx file to examples.

`cells` reads the file below its `header`, `columns` makes numbers or categories of the cells, and
`features` leaves out `identifiers` and encodes the rest.
"""
