"""Inputs from users' files: arrays, images and folders of samples."""
