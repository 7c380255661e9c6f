"""Credible and confidence regions: ellipsoids and simultaneous boxes."""

from jaxrobust.regions.region import Region, confidence_region, credible_region

__all__ = ["Region", "confidence_region", "credible_region"]
