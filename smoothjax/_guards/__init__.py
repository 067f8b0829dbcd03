"""What a model must satisfy before its votes count."""
