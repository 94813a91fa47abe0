"""What the driver and the operating system say. No framework is imported here."""
