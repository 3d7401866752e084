"""What users call models, hosts and a host's share."""
