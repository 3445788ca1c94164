class OrdersElsewhere:
    def db_for_write(self, model, **hints):
        return "routed" if model._meta.app_label == "orders" else None

    db_for_read = db_for_write
