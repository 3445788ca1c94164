from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView
from orders import views

urlpatterns = [
    path("", RedirectView.as_view(url="admin/")),
    path("admin/workflows/", include("queuety_celery.contrib.django.urls")),
    path("admin/", admin.site.urls),
    path("orders/", views.place_order),
    path("orders/<int:order_id>/", views.show_order),
    path("orders/<int:order_id>/payment/", views.record_payment),
]
