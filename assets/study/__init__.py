"""Study settings, the resolved study, and the trials that it records."""
