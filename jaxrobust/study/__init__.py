"""Coverage studies: many simulated data sets, fitted and scored on the device."""
