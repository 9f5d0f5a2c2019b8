"""Reading files, folders and hub data sets as records."""
