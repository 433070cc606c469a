"""Reading the files of Java SameDiff."""
