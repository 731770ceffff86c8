"""How much of its tolerance each assertion used: the report and the audit."""
