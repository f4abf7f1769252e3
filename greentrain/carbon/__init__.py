"""What a kWh costs in carbon and in money: by place, from a file, or from a service."""
