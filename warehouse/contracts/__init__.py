"""Data contracts: the schema and row constraints that a table must satisfy before it is published."""
