"""The flight recorder's ring, and the incidents that are written from it."""
