"""Image files in folders, with their classes and splits in the folders' names, in tables or in the files' names."""
