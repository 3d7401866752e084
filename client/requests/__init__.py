"""What the library, batches and the server ask for, and its way to a prompt's ids."""
