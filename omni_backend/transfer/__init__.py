"""The handoff of pages between stages: tickets, leases, and one file for each connector."""
