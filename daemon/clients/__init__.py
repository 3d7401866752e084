"""Local clients: their connections, requests and reported routes."""
