"""`pinlane run`, and how it reaches every Python process that the program starts."""
