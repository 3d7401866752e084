"""Long work on the store, which only the daemon may write."""
