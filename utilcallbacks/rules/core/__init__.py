"""What a rule is, how the rules are found, and what their policies say of a finding."""
