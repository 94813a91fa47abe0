"""How each framework's training loop is followed. Its private parts are touched here alone."""
