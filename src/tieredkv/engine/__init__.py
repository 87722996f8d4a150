"""Steps ragged rows through attention, a layer at a time. It knows no runtime."""
