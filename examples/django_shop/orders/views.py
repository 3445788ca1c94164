from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_GET, require_POST

from queuety_celery import InvalidTransition, current_queuety

from . import checkout
from .models import Order


@csrf_exempt
@require_POST
def place_order(request):
    order = checkout.place(Order(item=request.POST["item"]))
    return JsonResponse({"order": order.pk, "workflow": order.workflow_id}, status=201)


@csrf_exempt
@require_POST
def record_payment(request, order_id):
    order = get_object_or_404(Order, pk=order_id)
    try:
        checkout.record_payment(order, request.POST["reference"])
    except InvalidTransition:
        return JsonResponse({"error": "This order no longer takes a payment."}, status=409)
    return JsonResponse({"order": order.pk}, status=202)


@require_GET
def show_order(request, order_id):
    order = get_object_or_404(Order, pk=order_id)
    run = current_queuety().workflow_status(order.workflow_id)
    return JsonResponse({"status": order.status, "workflow": run.status})
