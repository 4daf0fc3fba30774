"""Table readers. Each returns data frames indexed by the row numbers that the user sees."""
