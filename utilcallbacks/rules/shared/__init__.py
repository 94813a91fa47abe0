"""The wording and the checks that several rules use."""
