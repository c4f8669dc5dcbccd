using Microsoft.AspNetCore.Mvc;
using Microsoft.Extensions.Caching.Distributed;

var builder = WebApplication.CreateBuilder(args);
builder.Logging.ClearProviders();
builder.Services.AddControllers();
builder.Services.AddSingleton<Shop>();
builder.Services.AddSingleton<IDistributedCache>(
    new RedisCache(int.Parse(builder.Configuration["REDIS_PORT"]!), "Shop:"));

var app = builder.Build();
app.Urls.Add("http://127.0.0.1:0");
app.MapControllers();
app.MapPost("/minimal", async (Shop shop, bool? gated) => Results.Created("/orders/1", await shop.Place(gated)))
    .AddEndpointFilter<IdempotencyFilter>();
app.MapGet("/runs", (Shop shop) => shop.Runs);
app.MapPost("/open-gate", (Shop shop) => shop.Gate.Release());

await app.StartAsync();
Console.WriteLine($"Listening on {app.Urls.Single()}");
await app.WaitForShutdownAsync();

public sealed record Order(Guid OrderId, decimal Total, ulong URLCount, string Note);

public sealed class Shop
{
    public int Runs;
    public readonly SemaphoreSlim Gate = new(0);

    public async Task<Order> Place(bool? gated)
    {
        Interlocked.Increment(ref Runs);
        if (gated == true) await Gate.WaitAsync();
        return new(Guid.NewGuid(), 1.10m, ulong.MaxValue, "Sipariş <b>&😀");
    }
}

[ApiController]
public sealed class OrdersController(Shop shop) : ControllerBase
{
    [HttpPost("/controller")]
    [Idempotent(CacheTimeInMinutes: 60)]
    public async Task<IActionResult> Create(bool? gated) => Created("/orders/1", await shop.Place(gated));
}
