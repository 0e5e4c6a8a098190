"""The forms that luci offers for some accelerators."""
