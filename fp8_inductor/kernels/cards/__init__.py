"""What is known of each GPU: its limits, its rates and its fastest tiles."""
