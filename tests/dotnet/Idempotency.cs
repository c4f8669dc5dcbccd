// The usual ASP.NET Core pattern, with its usual gaps: no lock, and no look at the request.

using System.Text.Json;
using Microsoft.AspNetCore.Mvc;
using Microsoft.AspNetCore.Mvc.Filters;
using Microsoft.Extensions.Caching.Distributed;

sealed record Saved(int StatusCode, object? Value);

sealed class Entry(IDistributedCache cache, Guid key)
{
    string Name => $"Idempotence_{key}";

    public static Entry? Of(HttpContext http) =>
        Guid.TryParse(http.Request.Headers["Idempotence-Key"], out var key)
            ? new(http.RequestServices.GetRequiredService<IDistributedCache>(), key)
            : null;

    public async Task<Saved?> Read() =>
        await cache.GetStringAsync(Name) is { } data ? JsonSerializer.Deserialize<Saved>(data) : null;

    public Task Write(int status, object? value, int minutes) =>
        cache.SetStringAsync(
            Name,
            JsonSerializer.Serialize(new Saved(status, value)),
            new DistributedCacheEntryOptions { AbsoluteExpirationRelativeToNow = TimeSpan.FromMinutes(minutes) });
}

[AttributeUsage(AttributeTargets.Method)]
sealed class IdempotentAttribute(int CacheTimeInMinutes) : Attribute, IAsyncActionFilter
{
    public async Task OnActionExecutionAsync(ActionExecutingContext context, ActionExecutionDelegate next)
    {
        if (Entry.Of(context.HttpContext) is not { } entry)
            context.Result = new BadRequestResult();
        else if (await entry.Read() is { } saved)
            context.Result = new ObjectResult(saved.Value) { StatusCode = saved.StatusCode };
        else if ((await next()).Result is ObjectResult { StatusCode: int status and >= 200 and < 300 } result)
            await entry.Write(status, result.Value, CacheTimeInMinutes);
    }
}

sealed class IdempotencyFilter : IEndpointFilter
{
    public async ValueTask<object?> InvokeAsync(EndpointFilterInvocationContext context, EndpointFilterDelegate next)
    {
        if (Entry.Of(context.HttpContext) is not { } entry) return Results.BadRequest();
        if (await entry.Read() is { } saved) return TypedResults.Json(saved.Value);
        var result = await next(context);
        if (result is IStatusCodeHttpResult { StatusCode: int status and >= 200 and < 300 } and IValueHttpResult it)
            await entry.Write(status, it.Value, 60);
        return result;
    }
}
