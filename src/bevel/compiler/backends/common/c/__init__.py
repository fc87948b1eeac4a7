"""Loops to C. No text of the user's gets into it."""
