"""Reading weights: the files, and the formats that matrices are stored in."""
