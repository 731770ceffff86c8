"""Any other array library: one that follows the Array API standard, or one that a project registers."""
