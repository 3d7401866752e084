"""What a home records of the models that it has."""
