"""Moving work into the hours when electricity is clean or cheap."""
