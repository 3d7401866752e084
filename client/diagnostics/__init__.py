"""What a bug report needs: where the time went, and on what machine."""
