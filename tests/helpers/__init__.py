"""This package holds the code that test modules share, since none may import another."""
