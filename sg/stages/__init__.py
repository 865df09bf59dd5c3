"""What a method works with: stages, the modules that they train, and plans."""
