"""Looking after studies and their stores: listing, removing, combining, exporting and clearing."""
