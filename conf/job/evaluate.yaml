# Judge a run, a folder or a hub model on a test file.
name: evaluate
