"""Running a trained model over the rows of files."""
