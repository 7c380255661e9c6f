"""From a CSV, TSV, xlsx or Parquet file to a table."""
