"""Bytes to the model: a module or folder for each format. Kineto's names appear only here."""
