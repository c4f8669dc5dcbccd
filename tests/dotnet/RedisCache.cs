using System.Net.Sockets;
using System.Text;
using Microsoft.Extensions.Caching.Distributed;

/// <summary>
/// Sends the commands that Microsoft's Redis cache sends, so that this service needs no package.
/// </summary>
sealed class RedisCache(int port, string instanceName) : IDistributedCache
{
    public byte[]? Get(string key) =>
        Send("HMGET", instanceName + key, "absexp", "sldexp", "data") is [_, _, var data] ? data : null;

    public void Set(string key, byte[] value, DistributedCacheEntryOptions options)
    {
        var life = options.AbsoluteExpirationRelativeToNow!.Value;
        var expires = (DateTimeOffset.UtcNow + life).Ticks;
        Send("HSET", instanceName + key, "absexp", expires, "sldexp", -1, "data", value);
        Send("EXPIRE", instanceName + key, (long)life.TotalSeconds);
    }

    public void Remove(string key) => Send("DEL", instanceName + key);

    // Only sliding expiry needs a refresh, and no entry here has one.
    public void Refresh(string key) { }

    public Task<byte[]?> GetAsync(string key, CancellationToken token = default) =>
        Task.Run(() => Get(key), token);

    public Task SetAsync(
        string key, byte[] value, DistributedCacheEntryOptions options, CancellationToken token = default) =>
        Task.Run(() => Set(key, value, options), token);

    public Task RemoveAsync(string key, CancellationToken token = default) => Task.Run(() => Remove(key), token);

    public Task RefreshAsync(string key, CancellationToken token = default) => Task.CompletedTask;

    /// <summary>Returns the strings of an array reply, and nothing for a number.</summary>
    byte[]?[] Send(params object[] words)
    {
        using var client = new TcpClient("127.0.0.1", port) { NoDelay = true };
        var stream = client.GetStream();
        stream.Write(Encoding.ASCII.GetBytes($"*{words.Length}\r\n"));
        foreach (var word in words)
        {
            var bytes = word as byte[] ?? Encoding.UTF8.GetBytes($"{word}");
            stream.Write([.. Encoding.ASCII.GetBytes($"${bytes.Length}\r\n"), .. bytes, .. "\r\n"u8]);
        }
        var first = ReadLine(stream);
        return first[0] switch
        {
            '-' => throw new IOException(first),
            '*' => [.. Enumerable.Range(0, int.Parse(first[1..])).Select(_ => ReadString(stream))],
            _ => [],
        };
    }

    static byte[]? ReadString(Stream stream)
    {
        var length = int.Parse(ReadLine(stream)[1..]);
        if (length < 0) return null;
        var bytes = new byte[length + 2];
        stream.ReadExactly(bytes);
        return bytes[..length];
    }

    static string ReadLine(Stream stream)
    {
        var line = new StringBuilder();
        for (int next; (next = stream.ReadByte()) is not ('\n' or -1);) line.Append((char)next);
        return line.ToString().TrimEnd();
    }
}
