"""What `--remote` needs: one ssh login, and the files that go over it."""
