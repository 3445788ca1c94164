from django.urls import path
from shop.celery import queuety
from shop.urls import urlpatterns as of_shop


def fails(request):
    item = request.POST["item"]
    queuety.workflow("requested").then("count").idempotency_key(item).dispatch({"item": item})
    raise RuntimeError("after the dispatch")


urlpatterns = [*of_shop, path("fails/", fails)]
