"""What the router's history says about which experts to hold."""
