"""Pure array programs behind jaxrobust. They check nothing and raise nothing."""
